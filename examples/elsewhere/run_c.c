/* Call the GP that was exported as C, and compare with the Python model. */
#include <math.h>
#include <stdio.h>

#include "gp.h"

int main(void) {
    double x, expected_mean, expected_variance, largest = 0;
    int count = 0;
    while (scanf("%lf %lf %lf", &x, &expected_mean, &expected_variance) == 3) {
        double mean, variance;
        gp(&x, &mean, &variance);

        double error = fabs(mean - expected_mean) + fabs(variance - expected_variance);
        if (!(error < 1e-10)) {
            fprintf(stderr, "At %g the error is %.1e, which is more than 1e-10.\n", x, error);
            return 1;
        }
        largest = fmax(largest, error);
        count++;
    }
    printf("C99, gp.c: the largest error at %d points is %.1e\n", count, largest);
    return count == 0;
}
